"""Makes every decision about kernels, turning a block's spec, a GPU and a token count into a `Program`."""
