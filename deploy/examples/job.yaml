# A plain Job on one node. An init container supplies the hook, so the training image needs no rebuild.
# Replace both images and the command.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 0
  # For `on_incident: recover`. stallwatch sets one of these conditions on the pods before it ends their ranks.
  podFailurePolicy:
    rules:
      - {action: FailJob, onPodConditions: [{type: StallwatchStop, status: "True"}]}
      - {action: Ignore, onPodConditions: [{type: StallwatchRetry, status: "True"}]}
  template:
    spec:
      restartPolicy: Never
      initContainers:
        - name: stallwatch-hook
          image: localhost/stallwatch:0.1.0
          command: [cp, -r, /opt/stallwatch/hook/., /stallwatch-hook]
          volumeMounts:
            - {name: stallwatch-hook, mountPath: /stallwatch-hook}
      containers:
        - name: train
          image: localhost/training:1
          command: [torchrun, --standalone, --nproc-per-node=2, train.py]
          env:
            - {name: STALLWATCH, value: "1"}
            # This replaces any PYTHONPATH that the image sets, so list that one too.
            - {name: PYTHONPATH, value: /stallwatch-hook}
          resources:
            limits: {nvidia.com/gpu: 2}
          volumeMounts:
            - {name: stallwatch, mountPath: /run/stallwatch, readOnly: true}
            - {name: stallwatch-hook, mountPath: /stallwatch-hook, readOnly: true}
      volumes:
        # DirectoryOrCreate lets the pod start on a node that has no agent.
        - name: stallwatch
          hostPath: {path: /run/stallwatch, type: DirectoryOrCreate}
        - {name: stallwatch-hook, emptyDir: {}}
