"""Records the torch calls that a program makes on hollow tensors as the ops of a trace."""
