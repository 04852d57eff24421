from tunecast_flows.cli import main

main()
