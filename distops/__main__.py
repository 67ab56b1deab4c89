from distops.cli.main import main

main()
