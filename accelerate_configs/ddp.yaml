# Several GPUs of one machine, each with the whole model. The fastest choice whenever the model fits.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2       # one for each GPU; --num_processes overrides it
main_process_port: 0   # any free port
mixed_precision: bf16
