"""These modules serve gpu_check.py, gpu_bench.py and gpu_plan.py. They need only the standard library."""
