"""What a call asks for, as checked records. The reference and every back end start from the same ones."""
