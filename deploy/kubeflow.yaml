# The same job for Kubeflow's Trainer. It needs etcd.yaml too.
# The runtime has no `torch` policy, which would fix the number of nodes and put the store on the first pod.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata: {name: reknit}
spec:
  mlPolicy: {numNodes: 1}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata: {labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}}
            spec:
              completionMode: Indexed
              # Each pod has a budget of its own, so one bad machine cannot fail the others.
              backoffLimitPerIndex: 3
              maxFailedIndexes: 2  # The number of nodes, less the minimum.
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
                    - name: node
                      volumeMounts: [{name: runs, mountPath: /runs}, {name: shm, mountPath: /dev/shm}]
                  volumes:
                    - {name: runs, persistentVolumeClaim: {claimName: runs}}  # It must be ReadWriteMany.
                    - {name: shm, emptyDir: {medium: Memory}}  # NCCL and loader processes need more than the default 64 MB.
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata: {name: train}
spec:
  runtimeRef: {kind: TrainingRuntime, name: reknit}
  trainer:
    numNodes: 4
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
    resourcesPerNode: {limits: {nvidia.com/gpu: "8"}}
