apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: downbeat
  labels: { app.kubernetes.io/name: downbeat }
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: downbeat }
