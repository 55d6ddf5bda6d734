# Trains on four machines, and goes on with as few as two. It needs etcd.yaml, and Kubernetes 1.33 or later.
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # Each pod has a budget of its own, so one bad machine cannot fail the others.
  backoffLimitPerIndex: 3
  maxFailedIndexes: 2  # With fewer than two pods left, the job could only wait.
  # A pod exits with 0 only when the whole job has finished, or `reknit stop` has ended it.
  successPolicy: {rules: [{succeededCount: 1}]}
  podFailurePolicy:
    rules:
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget}]}
      - {action: Ignore, onExitCodes: {operator: In, values: [75, 143]}}
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      containers:
        - name: train
          image: YOUR_IMAGE
          command: [reknit, run]
          args:
            - --nnodes=2:4
            - --nproc-per-node=gpu
            - --rdzv-backend=etcd
            - --rdzv-endpoint=reknit-etcd:2379
            - --rdzv-id=train
            - --run-dir=/runs/train
            - --shutdown-timeout=100
            - train.py
          env:
            - {name: REKNIT_SECRET, valueFrom: {secretKeyRef: {name: train, key: secret}}}
          resources: {limits: {nvidia.com/gpu: "8"}}
          volumeMounts: [{name: runs, mountPath: /runs}, {name: shm, mountPath: /dev/shm}]
      volumes:
        - {name: runs, persistentVolumeClaim: {claimName: runs}}  # It must be ReadWriteMany.
        - {name: shm, emptyDir: {medium: Memory}}  # NCCL and loader processes need more than the default 64 MB.
