"""The asyncio process that owns a device. It never imports user code, numpy or a device runtime."""
