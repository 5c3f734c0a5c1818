from latentmill.cli.main import main

main()
