// The star in ns-3. `star udp` or `star tcp` prints the frame-hops, and the CPU seconds of the simulation alone.
#include <ctime>
#include <iostream>

#include "ns3/applications-module.h"
#include "ns3/core-module.h"
#include "ns3/internet-module.h"
#include "ns3/point-to-point-module.h"

using namespace ns3;

int main(int, char** arguments) {
    const uint32_t hosts = 8, payload = 4096, frames = 8192;
    const bool tcp = std::string(arguments[1]) == "tcp";
    const std::string factory = tcp ? "ns3::TcpSocketFactory" : "ns3::UdpSocketFactory";
    Config::SetDefault("ns3::TcpSocket::SegmentSize", UintegerValue(payload));

    NodeContainer nodes(hosts + 1);
    InternetStackHelper().Install(nodes);
    PointToPointHelper cable;
    cable.SetDeviceAttribute("DataRate", StringValue("100Gbps"));
    cable.SetDeviceAttribute("Mtu", UintegerValue(9000));
    cable.SetChannelAttribute("Delay", StringValue("1us"));
    Ipv4AddressHelper subnets("10.0.0.0", "255.255.255.0");
    std::vector<Ipv4Address> addresses;
    for (uint32_t host = 0; host < hosts; host++) {
        addresses.push_back(subnets.Assign(cable.Install(nodes.Get(host), nodes.Get(hosts))).GetAddress(0));
        subnets.NewNetwork();
    }
    Ipv4GlobalRoutingHelper::PopulateRoutingTables();

    ApplicationContainer sinks;
    for (uint32_t host = 0; host < hosts; host++) {
        sinks.Add(PacketSinkHelper(factory, InetSocketAddress(Ipv4Address::GetAny(), 9)).Install(nodes.Get(host)));
        const Ipv4Address next = addresses[(host + 1) % hosts];
        if (tcp) {
            BulkSendHelper sender(factory, InetSocketAddress(next, 9));
            sender.SetAttribute("MaxBytes", UintegerValue(payload * frames));
            sender.SetAttribute("SendSize", UintegerValue(payload));
            sender.Install(nodes.Get(host));
        } else {
            // Unlike the plain client, this one sends real bytes.
            UdpEchoClientHelper sender(next, 9);
            sender.SetAttribute("MaxPackets", UintegerValue(frames));
            sender.SetAttribute("Interval", TimeValue(NanoSeconds(333)));
            sender.SetFill(sender.Install(nodes.Get(host)).Get(0), uint8_t(host + 1), payload);
        }
    }

    const std::clock_t start = std::clock();
    Simulator::Run();
    const double seconds = double(std::clock() - start) / CLOCKS_PER_SEC;
    uint64_t received = 0;
    for (uint32_t host = 0; host < hosts; host++) received += DynamicCast<PacketSink>(sinks.Get(host))->GetTotalRx();
    std::cout << 2 * received / payload << " " << seconds << "\n";
    Simulator::Destroy();
}
