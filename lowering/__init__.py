"""FX in, decisions out: capture, detect, lift, verify, replace and schedule."""
