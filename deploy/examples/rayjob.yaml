# A RayJob that runs Ray Train on two nodes. It needs the chart's injection.enabled, and nothing in the image.
# Only the workers have the label, as the ranks run there. Replace the image and the entrypoint.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: train
spec:
  entrypoint: python train.py
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - {name: ray-head, image: localhost/training:1}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          metadata:
            labels: {stallwatch.io/watch: "true"}
          spec:
            containers:
              - name: ray-worker
                image: localhost/training:1
                resources:
                  limits: {nvidia.com/gpu: 8}
