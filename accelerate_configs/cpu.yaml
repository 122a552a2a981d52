# One process on the CPU, even if there is a GPU. For several CPU processes, use ddp.yaml on a machine without one.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
use_cpu: true
num_machines: 1
num_processes: 1
mixed_precision: "no"
