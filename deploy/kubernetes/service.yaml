apiVersion: v1
kind: Service
metadata:
  name: downbeat
  labels: { app.kubernetes.io/name: downbeat }
spec:
  selector: { app.kubernetes.io/name: downbeat }
  ports:
    - { name: http, port: 8080, targetPort: http }
