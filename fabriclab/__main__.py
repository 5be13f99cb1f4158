from fabriclab.cli.main import main

main()
