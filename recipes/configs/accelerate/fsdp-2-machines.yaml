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
main_process_port: 29500
num_machines: 2
num_processes: 16
rdzv_backend: static
same_network: true
use_cpu: false
