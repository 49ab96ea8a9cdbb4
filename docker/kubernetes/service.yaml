apiVersion: v1
kind: Service
metadata:
  # Not "vllm": Kubernetes would then set VLLM_PORT=tcp://... in the namespace's pods, which vLLM refuses.
  name: inference
spec:
  selector:
    app.kubernetes.io/name: inference
  ports:
    - name: http
      port: 8000
      targetPort: http
---
# Gives each replica a DNS name of its own, such as inference-0.inference-pods.
apiVersion: v1
kind: Service
metadata:
  name: inference-pods
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: inference
  ports:
    - name: http
      port: 8000
      targetPort: http
