# Two nodes of 8 GPUs: kubectl apply -f examples/cluster/pytorchjob.yaml
# Set the image to one with Triga installed, and the claim to a volume that every pod can write.
# On PAI-DLC, choose the PyTorch framework and give the same command.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: triga
spec:
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: Never
      template: &pod
        spec:
          terminationGracePeriodSeconds: 600  # time to finish the step and save it
          containers:
            - name: pytorch
              image: YOUR_IMAGE
              command:
                - triga
                - train
                - math_grpo
                - policy.path=/shared/models/Qwen2.5-1.5B-Instruct
                - data.train=/shared/data/gsm8k
                - run.dir=/shared/runs/gsm8k
              resources:
                limits: {nvidia.com/gpu: 8}
              volumeMounts:
                - {name: shared, mountPath: /shared}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - {name: shared, persistentVolumeClaim: {claimName: YOUR_CLAIM}}
            - {name: shm, emptyDir: {medium: Memory}}  # for Ray's object store and NCCL
    Worker:
      replicas: 1
      restartPolicy: Never
      template: *pod
