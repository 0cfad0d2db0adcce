// Marks a function that runs on both a CPU and a GPU. Outside a CUDA source it means nothing.
#ifndef JAXSPLICE_HOST_DEVICE_H_
#define JAXSPLICE_HOST_DEVICE_H_

#ifdef __CUDACC__
#define JAXSPLICE_HOST_DEVICE __host__ __device__
#else
#define JAXSPLICE_HOST_DEVICE
#endif

#endif  // JAXSPLICE_HOST_DEVICE_H_
