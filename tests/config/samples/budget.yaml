# The budget chooses all that is left out.
memory_budget: 20.5GiB
precision: bf16
prefetch_units: 2
recomputed_blocks: 4
memory:
  optimizer_offloading: 0.25
  activation_offloading: 0.5
  step_on_device: true
