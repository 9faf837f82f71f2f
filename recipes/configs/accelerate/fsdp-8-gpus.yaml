compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
  fsdp_activation_checkpointing: true
# The seconds that a stopped run has to write its checkpoint; torchrun's default is 30. Accelerate
# has no key of its own for this, but hands those of this section on to torchrun.
mpirun_config:
  shutdown_timeout: 900
mixed_precision: bf16
num_machines: 1
num_processes: 8
use_cpu: false
