apiVersion: apps/v1
kind: Deployment
metadata:
  name: downbeat
  labels: { app.kubernetes.io/name: downbeat }
spec:
  replicas: 3
  # Lets shards settle on one new node before the next is replaced.
  minReadySeconds: 10
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: { app.kubernetes.io/name: downbeat }
  template:
    metadata:
      labels: { app.kubernetes.io/name: downbeat }
    spec:
      terminationGracePeriodSeconds: 50
      automountServiceAccountToken: false
      # Or the Service would add DOWNBEAT_PORT and more, which look like settings.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: downbeat }
      containers:
        - name: downbeat
          image: downbeat:0.1.0
          ports:
            - { name: http, containerPort: 8080 }
          env:
            - name: DOWNBEAT_NODE_NAME
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
            - name: DOWNBEAT_STORE
              valueFrom:
                secretKeyRef: { name: downbeat, key: store }
            - name: DOWNBEAT_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: { name: downbeat, key: admin-token }
          envFrom:
            - configMapRef: { name: downbeat, optional: true }
          # Five minutes for a schema migration after an upgrade.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          # Not /ready: a restart does not help a node that is waiting for its database.
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            # Keeps answering until the Service has stopped sending requests here.
            preStop:
              sleep: { seconds: 5 }
          # No CPU limit: throttling makes starts late and can cost a node its lease.
          resources:
            requests: { cpu: 250m, memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
