# The store. With its volume, a restart of this pod only delays a recovery. It serves any number of jobs.
apiVersion: v1
kind: Service
metadata: {name: reknit-etcd}
spec:
  selector: {app: reknit-etcd}
  ports: [{port: 2379}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: reknit-etcd}
spec:
  serviceName: reknit-etcd
  replicas: 1
  selector: {matchLabels: {app: reknit-etcd}}
  template:
    metadata: {labels: {app: reknit-etcd}}
    spec:
      containers:
        - name: etcd
          image: gcr.io/etcd-development/etcd:v3.5.30
          command:
            - etcd
            - --data-dir=/data/etcd
            - --listen-client-urls=http://0.0.0.0:2379
            - --advertise-client-urls=http://reknit-etcd:2379
            - --auto-compaction-retention=5m
          readinessProbe: {httpGet: {path: /health, port: 2379}}
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 4Gi}}
