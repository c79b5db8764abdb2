# Stage 3, with everything that can rest on disk resting there.
stage: 3
precision: bf16
activation_checkpointing: 2
overlap:
  max_pending_syncs: 2
  sync_timeout_secs: 1500.5
memory:
  offload_dir: /mnt/données
  gradient_compression: true
  compression_bits: 16
