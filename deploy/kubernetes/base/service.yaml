# Headless: the name gives every pod's address, and the client balances each call among them.
# An ordinary Service balances connections, and gRPC keeps a single one.
apiVersion: v1
kind: Service
metadata:
  name: cxr
spec:
  clusterIP: None
  selector: {app: cxr}
  ports:
    - {name: grpc, port: 8001, targetPort: grpc}
