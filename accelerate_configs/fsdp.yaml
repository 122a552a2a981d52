# PyTorch's FSDP2: weights, gradients and the optimizer's state are split between the GPUs.
# Its checkpoints also continue under DDP or in one process.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2       # one for each GPU; --num_processes overrides it
main_process_port: 0   # any free port
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: SIZE_BASED_WRAP
  fsdp_min_num_params: 1000000  # a module of this size is gathered, and freed again, on its own
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: false
  fsdp_state_dict_type: FULL_STATE_DICT
