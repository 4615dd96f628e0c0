global:
  scrape_interval: 5s
scrape_configs:
  - job_name: cxr
    static_configs:
      - targets: ["server:8002", "gpu:8002"]
