"""`--as-gpu`: a script that was written for CUDA and NCCL runs on the CPU.

The script and its libraries are shown GPUs. PyTorch's own code is shown the CPU, since its Python has to
agree with its C++, which cannot be persuaded otherwise. `views` tells the two apart, and the other modules
translate wherever a device passes from one to the other. `install.as_gpu` puts them all in place.
"""
