"""The sizes that both models' latents and tokens have."""

LATENT_CHANNELS = 16
PATCH = 2  # latent cells per side of a token
PATCH_VALUES = LATENT_CHANNELS * PATCH * PATCH
SPACE_STRIDE = 8  # pixels per latent cell
TIME_STRIDE = 4  # video frames per latent frame
