# A Vertex AI job on three Spot machines with two GPUs each. Put in your own image and bucket, and then:
#   gcloud ai custom-jobs create --region us-central1 --display-name headrace --config examples/vertex_job.yaml
# The image needs headrace[cli,gcs], with examples/ and configs/ in its working directory.
workerPoolSpecs:
  - replicaCount: 1  # Vertex AI allows only one replica in the first pool.
    machineSpec: &machine
      machineType: a2-highgpu-2g
      acceleratorType: NVIDIA_TESLA_A100
      acceleratorCount: 2
    containerSpec: &container
      imageUri: YOUR-IMAGE
      command: [python, examples/train_from_config.py]
      args: [fit, --config=configs/vertex_ai.yaml, "--data.train=gs://YOUR-BUCKET/text"]
  - replicaCount: 2
    machineSpec: *machine
    containerSpec: *container
baseOutputDirectory:
  outputUriPrefix: gs://YOUR-BUCKET/runs/headrace  # Its folder `checkpoints` becomes AIP_CHECKPOINT_DIR.
scheduling:
  strategy: SPOT
  restartJobOnWorkerRestart: true  # All ranks start again together, and resume from the last checkpoint.
