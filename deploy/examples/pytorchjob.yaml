# A Kubeflow PyTorchJob on two nodes, from an image that has stallwatch installed. Replace the image and the command.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: train
spec:
  nprocPerNode: "8"
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: Never
      template: &pod
        spec:
          containers:
            - name: pytorch
              image: localhost/training:1
              command: [torchrun, train.py]
              env:
                - {name: STALLWATCH, value: "1"}
              resources:
                limits: {nvidia.com/gpu: 8}
              volumeMounts:
                - {name: stallwatch, mountPath: /run/stallwatch, readOnly: true}
          volumes:
            - name: stallwatch
              hostPath: {path: /run/stallwatch, type: DirectoryOrCreate}
    Worker:
      replicas: 1
      restartPolicy: Never
      template: *pod
