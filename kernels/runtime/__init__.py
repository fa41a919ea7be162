"""Building CUDA sources with NVRTC, and launching the results through the driver API."""
