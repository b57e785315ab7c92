from attngen.cli import main

main(prog_name="attngen")
