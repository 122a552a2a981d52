# One GPU; pick it with --gpu_ids. Without a GPU this runs on the CPU, and the log's first line says so.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
mixed_precision: bf16  # fp16 on cards older than Ampere; "no" for fp32
