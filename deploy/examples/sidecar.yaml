# For namespaces whose Pod Security level forbids host folders: the agent runs in the pod. This passes `restricted`.
# It needs the Secret stallwatch-agent in its namespace; docs/how-to/kubernetes.md says how to make it.
# Replace the images, the command and, if the release or its namespace is not `stallwatch`, the coordinator's address.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      # The agent must see the ranks' processes, and run as their user.
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: stallwatch-hook
          image: localhost/stallwatch:0.1.0
          command: [cp, -r, /opt/stallwatch/hook/., /stallwatch-hook]
          securityContext: &unprivileged
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: stallwatch-hook, mountPath: /stallwatch-hook}
        # It has no probes, so that the training never waits for it.
        - name: stallwatch
          image: localhost/stallwatch:0.1.0
          restartPolicy: Always
          args:
            - agent
            - --socket=/run/stallwatch/agent.sock
            - --state-dir=/tmp/stallwatch
            - --coordinator=stallwatch-coordinator.stallwatch.svc:9474
          env:
            - {name: STALLWATCH_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            - {name: JOB, valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}}
            - {name: STALLWATCH_KUBERNETES_OWN_POD, value: $(NAMESPACE)/$(POD)/$(POD_UID)}
            - {name: STALLWATCH_KUBERNETES_OWN_WORKLOAD, value: Job/$(JOB)}
            - {name: STALLWATCH_TLS_CA, value: /etc/stallwatch/ca.crt}
            - {name: STALLWATCH_AGENT_TOKEN_FILE, value: /etc/stallwatch/agent-token}
            - {name: STALLWATCH_GPU_ENABLED, value: "false"}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext: *unprivileged
          volumeMounts:
            - {name: stallwatch, mountPath: /run/stallwatch}
            - {name: stallwatch-credentials, mountPath: /etc/stallwatch, readOnly: true}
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
          securityContext: *unprivileged
          volumeMounts:
            - {name: stallwatch, mountPath: /run/stallwatch, readOnly: true}
            - {name: stallwatch-hook, mountPath: /stallwatch-hook, readOnly: true}
      volumes:
        - {name: stallwatch, emptyDir: {}}
        - {name: stallwatch-hook, emptyDir: {}}
        - name: stallwatch-credentials
          secret: {secretName: stallwatch-agent}
