"""The CPU backend: our C++ kernels, which compute in fp32."""
