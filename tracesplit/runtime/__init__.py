"""The cache, the generated code, and the bridge to autograd."""
