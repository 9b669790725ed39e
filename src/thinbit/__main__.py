from thinbit.cli.main import main

main()
