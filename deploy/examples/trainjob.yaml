# A Kubeflow TrainJob on two nodes. It needs the chart's injection.enabled, and nothing in the image.
# The label is on the pods of the runtime, so every TrainJob that uses the runtime is watched. In a namespace that has
# the label, any runtime will do, such as Kubeflow's own torch-distributed. Replace the image and the command.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: torch-watched
  labels: {trainer.kubeflow.org/framework: torch}
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
            spec:
              template:
                metadata:
                  labels: {stallwatch.io/watch: "true"}
                spec:
                  containers:
                    - {name: node, image: localhost/training:1}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef: {name: torch-watched}
  trainer:
    numNodes: 2
    command: [torchrun, train.py]
    resourcesPerNode:
      limits: {nvidia.com/gpu: 8}
