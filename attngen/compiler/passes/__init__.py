"""The launches that make up a program."""
