/* What torch's autograd engine asks of the CUDA driver before a backward pass. */
int pretended_devices = 0;

/* c10::cuda::device_count() */
signed char _ZN3c104cuda12device_countEv(void) { return pretended_devices; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0;
    *active = 0;
    return 0;
}
