from fabriclab.cli.start import main

main()
raise SystemExit
