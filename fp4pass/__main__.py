from fp4pass.cli import main

main()
