# DeepSpeed ZeRO-1: the optimizer's state is split between the GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2       # one for each GPU; --num_processes overrides it
main_process_port: 0   # any free port
mixed_precision: bf16
deepspeed_config:
  zero_stage: 1
  gradient_clipping: 0.0  # the recipe's --max_grad_norm does the clipping
  zero3_init_flag: false
  deepspeed_multinode_launcher: standard
