"""What `attngen.flash_attn` offers: flash-attn's arguments, put into attngen's."""
