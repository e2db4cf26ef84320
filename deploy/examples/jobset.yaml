# A JobSet on two nodes, from an image that has stallwatch installed. Replace the image and the script.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train
spec:
  # For `on_incident: recover`. The failed Job's message names the condition that stallwatch has set on its pods.
  failurePolicy:
    maxRestarts: 0
    rules:
      - name: stop
        action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
        onJobFailureMessagePatterns: [StallwatchStop]
      - name: retry
        action: RestartJobSetAndIgnoreMaxRestarts
        onJobFailureReasons: [PodFailurePolicy]
        onJobFailureMessagePatterns: [StallwatchRetry]
  replicatedJobs:
    - name: workers
      template:
        spec:
          parallelism: 2
          completions: 2
          completionMode: Indexed
          backoffLimit: 0
          podFailurePolicy:
            rules:
              - {action: FailJob, onPodConditions: [{type: StallwatchStop, status: "True"}]}
              - {action: FailJob, onPodConditions: [{type: StallwatchRetry, status: "True"}]}
          template:
            spec:
              restartPolicy: Never
              containers:
                - name: train
                  image: localhost/training:1
                  command: [torchrun, --nnodes=2, --nproc-per-node=8, --master-addr=train-workers-0-0.train, train.py]
                  env:
                    - name: PET_NODE_RANK
                      valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
                    - {name: STALLWATCH, value: "1"}
                    # The name in alerts, which must be the same in every pod. The script's name if unset.
                    - name: STALLWATCH_JOB
                      valueFrom: {fieldRef: {fieldPath: "metadata.labels['jobset.sigs.k8s.io/jobset-name']"}}
                  resources:
                    limits: {nvidia.com/gpu: 8}
                  volumeMounts:
                    - {name: stallwatch, mountPath: /run/stallwatch, readOnly: true}
              volumes:
                - name: stallwatch
                  hostPath: {path: /run/stallwatch, type: DirectoryOrCreate}
