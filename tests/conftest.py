import jax

# Several CPU devices, so that sharding is tested without an accelerator.
jax.config.update("jax_num_cpu_devices", 4)
