from dopafed.commands.main import main

main()
