from qat.cli import program

program()
