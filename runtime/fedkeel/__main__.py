from fedkeel.cli import main

main(prog_name="fedkeel")
