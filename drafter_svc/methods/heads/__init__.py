"""What the methods share that draft from the target's hidden states: EAGLE-3, MTP and DFlash."""
