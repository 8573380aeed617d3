"""The latent ODE."""
