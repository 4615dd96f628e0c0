apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: cxr
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: cxr}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: cxr_queue_microseconds}  # from ../prometheus-adapter.yaml
        target: {type: AverageValue, averageValue: "50000"}
